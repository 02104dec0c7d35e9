"""`python -m dclmdb_ext.evaluate`, and `evaluate.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.evaluate import main

if __name__ == "__main__":
    sys.exit(main())
