from tallylm.cli import main

main()
