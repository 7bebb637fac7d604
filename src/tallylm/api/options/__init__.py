"""Each command's options: the one source of its flags, its Python keywords and their help.

`--help` imports this package, so it must import no NumPy, Numba or PyTorch. Types from modules
that do are named in quotes, and are checked where the value is used. The classes have no `eq`
or `repr`, which would double the time of this import.
"""
