import sys


def main() -> None:
    try:
        import fcntl  # noqa: F401
    except ImportError:
        sys.exit("wake-daemon does not run on native Windows; run it in WSL 2 (`wsl --install`)")
    if sys.argv[1:2] == ["hook"]:  # runs on every turn, so it skips the argument parser
        from wake_daemon.cli.hook import main as run
    else:
        from wake_daemon.cli.main import main as run
    run()


if __name__ == "__main__":
    main()
