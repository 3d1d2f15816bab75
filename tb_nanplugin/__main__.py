import sys

from tb_nanplugin._surfaces.cli import main

sys.exit(main())
