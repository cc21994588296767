"""The `completion` command."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

COMPLETIONS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(COMPLETIONS)))
@click.pass_context
def print_completion_script(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands in a shell.

    \b
    bash, in ~/.bashrc:     eval "$(wake-daemon completion bash)"
    zsh, in ~/.zshrc:       eval "$(wake-daemon completion zsh)"
    fish, in config.fish:   wake-daemon completion fish | source
    """
    completion = COMPLETIONS[shell](
        ctx.find_root().command, {}, "wake-daemon", "_WAKE_DAEMON_COMPLETE"
    )
    click.echo(completion.source())
