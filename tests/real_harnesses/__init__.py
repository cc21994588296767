"""Tests against the real harnesses, with a mock model and no network.

    with Deployment(ClaudeDriver) as deployment:
        deployment.start_agent()
        message = deployment.product.send_message()
        request = deployment.model.wait_for_text(message.subject)

This package imports nothing from `wake_daemon`: it runs the installed command. Two environment
variables shorten a development run:

    HARNESS_CASES    a regular expression that selects cases of `test_harnesses.py` by name
    HARNESS_TIMEOUT  the seconds to wait for an expected event (default 30)
"""
