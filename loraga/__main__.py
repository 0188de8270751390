from loraga.cli.main import main

raise SystemExit(main())
