import sys

from sdnet.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
