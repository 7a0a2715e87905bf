from lown.cli import main

raise SystemExit(main())
