from scripts.bench.command import main

main()
