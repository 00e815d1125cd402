from shardstream.cli import main

raise SystemExit(main())
