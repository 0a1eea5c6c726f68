from autobs.launch.main import main

main()
