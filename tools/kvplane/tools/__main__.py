from kvplane.tools.cli import main

main()
