from rope_export.cli.main import main

main()
