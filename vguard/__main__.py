from vguard.cli.main import main

main()
