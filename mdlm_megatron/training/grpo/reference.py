"""The frozen model that the KL term pulls towards. Checkpoints carry it, so a run never depends on its source again."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from mdlm_megatron.checkpoint.tensors import Held, load_tensors, model_weights
from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.model.language_model import Rows
from mdlm_megatron.parallel.pipeline import Pipeline, build_chunks
from mdlm_megatron.parallel.world import World
from mdlm_megatron.training.preflight import Run

_PREFIX = "reference."


class Reference:
    def __init__(self, run: Run, world: World) -> None:
        config = run.config
        chunks = build_chunks(world, config.model, run.data.vocabulary, run.kernels, head_chunk=config.train.head_chunk)
        for chunk in chunks:
            chunk.requires_grad_(False)
        self._pipeline, self._temperature = Pipeline(world, chunks, run.kernels), config.sample.temperature
        weights = list(model_weights(chunks))
        # The replicas take turns, so that each writes its share.
        self.held = [
            Held(item.flat, [replace(p, replica=p.replica or int(other)) for p in item.pieces], _PREFIX)
            for index, item in enumerate(weights)
            for other in [index % world.dp_size != world.dp_rank]
        ]
        if run.resume:
            load_tensors(self.held, run.resume.path)
        else:
            assert run.init_from
            run.init_from.load(weights)

    def logp(self, batches: list[Batch]) -> list[Tensor]:
        """On the last stage, each batch's log-probabilities at the rollouts' temperature; elsewhere nothing."""
        return self._pipeline.read(batches, [partial(self._read, batch.targets) for batch in batches])

    def _read(self, targets: Tensor, rows: Rows) -> Tensor:
        return rows.predict(targets.to(rows.hidden.device), lambda logp, _: logp, self._temperature).logp
