from minicpm_edge.cli.main import main

main()
