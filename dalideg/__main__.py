from dalideg.cli import main

raise SystemExit(main())
