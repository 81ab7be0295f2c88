from factcurve.cli import main

main()
