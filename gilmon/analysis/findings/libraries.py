"""What to change in a library that holds the GIL, in that library's own words.

To add one, add a row. A test checks each of its `settings` against the installed library.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gilmon.sites import Frame, library_frames


class Remedy(NamedTuple):
    # It applies if a frame's path has this in it. The first row that applies is used.
    path: str
    advice: str
    # Each is the full name of a class or a function, a colon and one of its arguments.
    settings: tuple[str, ...] = ()


_ON_A_POOLS_RESULTS = (
    "That thread unpickles what the worker processes return, which needs this process's GIL. Have "
    "them return less, or arrays in place of many small objects."
)
_ON_LIGHTNINGS_BAR = (
    "That is Lightning's progress bar. Give `Trainer` the argument `enable_progress_bar=False`, or "
    "the callback `TQDMProgressBar(refresh_rate=50)`."
)
_ON_LIGHTNINGS_LOGGERS = "Raise `log_every_n_steps` of Lightning's `Trainer`."

REMEDIES = (
    Remedy(
        "lightning/pytorch/callbacks/progress/",
        _ON_LIGHTNINGS_BAR,
        (
            "lightning.Trainer:enable_progress_bar",
            "lightning.pytorch.callbacks.TQDMProgressBar:refresh_rate",
        ),
    ),
    Remedy(
        "pytorch_lightning/callbacks/progress/",
        _ON_LIGHTNINGS_BAR,
        ("pytorch_lightning.Trainer:enable_progress_bar",),
    ),
    Remedy(
        "lightning/pytorch/loggers/",
        _ON_LIGHTNINGS_LOGGERS,
        ("lightning.Trainer:log_every_n_steps",),
    ),
    Remedy(
        "lightning/pytorch/plugins/io/async_plugin.py",
        "Save checkpoints less often, with `every_n_train_steps` of `ModelCheckpoint`.",
        ("lightning.pytorch.callbacks.ModelCheckpoint:every_n_train_steps",),
    ),
    Remedy(
        "transformers/integrations/integration_utils.py",
        "In `TrainingArguments`, raise `logging_steps`, or name fewer loggers in `report_to`.",
        (
            "transformers.TrainingArguments:logging_steps",
            "transformers.TrainingArguments:report_to",
        ),
    ),
    Remedy(
        "transformers/trainer_callback.py",
        "In `TrainingArguments`, set `disable_tqdm=True`, or raise `logging_steps`.",
        ("transformers.TrainingArguments:disable_tqdm",),
    ),
    Remedy(
        "torch/distributed/checkpoint/_async_thread_executor.py",
        "Give `async_save` the argument `async_checkpointer_type=AsyncCheckpointerType.PROCESS`.",
        ("torch.distributed.checkpoint.async_save:async_checkpointer_type",),
    ),
    Remedy(
        "tensorboard/summary/writer/event_file_writer.py",
        "This thread writes what `SummaryWriter` is given, and its time grows with the bytes. Log "
        "less often, or smaller images and histograms.",
    ),
    Remedy(
        "rich/live.py",
        "That is rich redrawing a live display. Lower `refresh_per_second` of its `Progress` or "
        "`Live`. Under Lightning, give `Trainer` the argument `enable_progress_bar=False`.",
        ("rich.progress.Progress:refresh_per_second", "rich.live.Live:refresh_per_second"),
    ),
    Remedy(
        "tqdm/std.py",
        "That is tqdm redrawing its bar. Raise its `mininterval`, and give `set_postfix` the "
        "argument `refresh=False`.",
        ("tqdm.tqdm.__init__:mininterval", "tqdm.tqdm.set_postfix:refresh"),
    ),
)
_RECEIVERS = {
    ("process.py", "wait_result_broken_or_wakeup"),
    ("pool.py", "_handle_results"),
}


def remedy_for(stack: Sequence[Frame]) -> str:
    frames = library_frames(stack)
    if any((frame.file_name, frame.function) in _RECEIVERS for frame in frames):
        return _ON_A_POOLS_RESULTS
    # A progress bar's own `__iter__` is around the work of whatever it counts.
    paths = [frame.file for frame in frames if frame.function != "__iter__"]
    return next((r.advice for r in REMEDIES if any(r.path in path for path in paths)), "")
