"""Small parts that every layer uses: errors, arrays, progress, options and plug-ins."""
