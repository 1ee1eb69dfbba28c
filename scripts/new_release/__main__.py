from scripts.new_release.command import main

main()
