"""`python -m dclmdb_ext.analyze`, and `analyze.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.analyze import main

if __name__ == "__main__":
    sys.exit(main())
