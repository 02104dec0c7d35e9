"""`python -m dclmdb_ext.compare`, and `compare.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.compare import main

if __name__ == "__main__":
    sys.exit(main())
