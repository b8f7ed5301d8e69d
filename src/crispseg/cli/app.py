"""The `crispseg` command: it dispatches to a subcommand, and reports every failure as one message."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache

from cyclopts import App, CycloptsError, Parameter

from crispseg import __version__
from crispseg.cli.common import print_message
from crispseg.cli.errors import DirectoryRunError, format_command_error
from crispseg.utils.errors import CrispsegError, require_extra
from crispseg.utils.formatting import is_expected_error

# The summaries are repeated here, so that listing the commands imports none of them.
COMMANDS = {
    "demo": "Refine a coarse mask of a sample photo, and draw it before and after.",
    "refine": "Refine the scores or the coarse mask of an image, a volume or a directory.",
    "refine-instances": "Refine the instance masks, multi-label sigmoids or activation maps of an image.",
    "cutout": "Cut an object out with a soft edge, or blur its background.",
    "video": "Refine the masks of a video, and remove their flicker.",
    "inspect": "Summarize a labeled data set and report its problems.",
    "evaluate": "Compare masks with the ground truth, before and after refinement.",
    "tune": "Search for the CRF settings that suit your data.",
    "train": "Train a segmentation network on your data.",
    "predict": "Segment an image or a directory with a network.",
    "export": "Export a trained network to ONNX.",
    "compare": "Train and evaluate several methods on one data set.",
    "train-refiner": "Fine-tune the learned refiner on your labeled images.",
}
_TORCH_PACKAGES = ("torch", "torchvision", "timm", "transformers", "accelerate", "safetensors")


def create_app() -> App:
    """Create the application. A subcommand is imported only when it runs."""
    app = App(
        name="crispseg",
        help="Make segmentation masks better, fast, and see whether they really are better.",
        version=__version__,
        default_parameter=Parameter(negative_iterable=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for index, (name, summary) in enumerate(COMMANDS.items()):
        module = name.replace("-", "_")
        app.command(f"crispseg.cli.{module}:{module}", name=name, help=summary, sort_key=index)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line. The exit status is 0, 1 for a failure, 2 for a usage error, or 130 for Ctrl-C."""
    if arguments is None:
        return _run_as_process()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Its encoding may lack the characters of a class name.
    # Cyclopts would import every command, and torch with them, to report this.
    if arguments and arguments[0] not in (*COMMANDS, "--help", "-h", "--version"):
        print_message(f"Error: {arguments[0]!r} is not a command. Expected one of {', '.join(COMMANDS)}.")
        return 2

    def format_message(error: BaseException) -> str:
        options = _list_options(arguments[0]) if getattr(error, "parameter", None) else ()
        return format_command_error(error, options)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda warning, *_, **__: print_message(f"Warning: {warning}")
            return _run_command(arguments)
    except CycloptsError as error:
        print_message(f"Error: {error} Add --help to see the options.")
        return 2
    except KeyboardInterrupt:
        print_message("Interrupted.")
        return 130
    except BrokenPipeError:  # As in `crispseg inspect DATA | head`. Python would report it again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except DirectoryRunError as run_error:
        for image, image_error in run_error.errors.items():
            message = format_message(image_error)
            print_message(f"Failed: {message}" if image in message else f"Failed: {image}: {message}")
        print(run_error)
        return 1
    except Exception as error:
        if os.environ.get("CRISPSEG_DEBUG"):
            raise
        hint = "" if is_expected_error(error) else " This is a bug in crispseg. Set CRISPSEG_DEBUG=1 for a traceback."
        print_message(f"Error: {format_message(error)}{hint}")
        return 1


def _run_command(arguments: Sequence[str]) -> int:
    try:
        status = create_app()(arguments, exit_on_error=False, print_error=False)
    except ImportError as error:
        # Cyclopts wraps the import error of a lazily loaded command.
        cause = error if error.name else error.__cause__
        if isinstance(error, CrispsegError) or not isinstance(cause, ImportError):
            raise
        if (cause.name or "").partition(".")[0] not in _TORCH_PACKAGES:
            raise cause from None
        with require_extra("torch", "This command"):
            raise cause from None
    return status if isinstance(status, int) else 0


@cache
def _list_options(command: str) -> frozenset[str]:
    return frozenset(
        name for argument in create_app()[command].assemble_argument_collection() for name in argument.names
    )


def _run_as_process() -> int:
    """Run `sys.argv`, without traversing the long-lived objects of imports for garbage, during the run or at exit."""
    gc.set_threshold(50_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # The search reads every installed package.
    status: int | None = None

    @atexit.register  # It is registered first, so it runs after the exit handlers of the libraries.
    def skip_final_collection() -> None:
        gc.freeze()
        # Triton, which torch imports, would report its frozen objects as leaks when the interpreter is finalized.
        if "triton" in sys.modules and status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    status = main(sys.argv[1:])
    return status
