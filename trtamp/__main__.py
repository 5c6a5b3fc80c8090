from trtamp.cli import main

raise SystemExit(main())
