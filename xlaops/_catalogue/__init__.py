"""The calls of every op that `xlaops check` and the tests share."""
