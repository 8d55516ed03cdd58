from dryfit._cli.main import main

main()
