from jaxsure.cli.main import main

main()
