"""`python -m dclmdb_ext.serve`, and `serve.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.serve import main

if __name__ == "__main__":
    sys.exit(main())
