import sys

from tokenway.gateway.commands.main import main

sys.exit(main())
