from hkos.cli import main

main()
