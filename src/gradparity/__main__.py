import sys

from gradparity._command import main

sys.exit(main())
