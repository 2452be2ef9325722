from xcheck.cli.main import main

main()
