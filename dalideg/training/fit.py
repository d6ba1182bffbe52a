"""The loop over epochs."""

from collections.abc import Mapping

from dalideg.loading.batches import BatchLoader
from dalideg.training.checkpoints import Checkpointer
from dalideg.training.trainer import Trainer


def fit(trainer: Trainer, loaders: Mapping[str, BatchLoader], checkpointer: Checkpointer) -> None:
    """Train on `loaders["train"]` until the last epoch, evaluating on the other loaders after each."""
    metric = trainer.objective.metric
    epoch_count, test_every = trainer.settings.optimizer.epochs, trainer.settings.run.test_every
    while not trainer.is_finished:
        row = trainer.train_epoch(loaders["train"], checkpointer.save_if_due)
        is_tested = row["epoch"] == epoch_count or (test_every and row["epoch"] % test_every == 0)
        split_names = [name for name in loaders if name != "train" and (is_tested or name != "test")]
        for name in split_names:
            row[f"{name}_loss"], row[f"{name}_{metric}"] = trainer.evaluate(
                name, loaders[name], checkpointer.save_if_due
            )
        checkpointer.end_epoch(row)
        scores = "".join(f"  {name} {metric} {row[f'{name}_{metric}']:.4f}" for name in split_names)
        trainer.ranks.log(
            f"epoch {row['epoch']}/{epoch_count}  loss {row['train_loss']:.4f}  "
            f"{metric} {row[f'train_{metric}']:.4f}{scores}  {row['images_per_second']:,.0f} img/s"
        )
