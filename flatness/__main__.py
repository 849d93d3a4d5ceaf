from flatness.cli.main import main

main()
