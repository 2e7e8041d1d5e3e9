from ortclip.cli import main

main()
