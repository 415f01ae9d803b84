from thinkserve.cli import main

raise SystemExit(main())
