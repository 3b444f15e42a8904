from txl_export.cli import main

main()
