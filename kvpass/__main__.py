from kvpass.cli import main

main()
