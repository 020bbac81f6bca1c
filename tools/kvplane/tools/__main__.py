from kvplane.app.cli.main import main

main()
