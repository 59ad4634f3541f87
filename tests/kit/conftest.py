collect_ignore = ["sample_suite.py"]  # test_modes.py runs it in a process of its own.
