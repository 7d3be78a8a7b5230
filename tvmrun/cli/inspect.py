from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import typer

from tvmrun import api, artifact, config
from tvmrun.cli import options
from tvmrun.cli.output import format_shape, print_fields, print_json, print_table


def describe_check(check: Mapping[str, Any]) -> str:
    if check.get("status") != "passed":
        text = f"unchecked ({check.get('reason') or 'compile with --sample X.npz to check it'})"
    else:
        text = f"within {check.get('error', 0):.1e} of {check.get('reference')}"
        if reason := check.get("reason"):
            text += f" ({reason})"
        if skipped := check.get("unchecked_targets"):
            text += f", but unchecked for {', '.join(skipped)}"
    if loss := check.get("loss"):
        inputs = "the sample" if loss["real_inputs"] else "made-up inputs"
        text += f" in fp32; on {inputs}, {loss['precision']} adds an error of {loss['error']:.1e}"
        if loss["top1_agreement"] is not None:
            text += f" and keeps {loss['top1_agreement']:.1%} of top-1 results"
    return text


def _print_variant(variant: artifact.Variant, list_layers: bool) -> None:
    tunable = [layer for layer in variant.layers if layer.workload]
    print()
    print_fields(
        {
            "target": f"{variant.target} on {variant.machine}",
            "needs": " ".join(variant.features) or "nothing special",
            "code": f"{(variant.code.size + variant.gpu_code.size) / 2**10:.0f} KiB",
            "weights": f"{variant.weights.size / 2**20:.1f} MiB, shared between processes",
            "working memory": f"{variant.arena_bytes / 2**20:.1f} MiB a call at fixed sizes",
            "layers": f"{len(variant.layers)}; {sum(layer.tuned for layer in tunable)} of "
            f"{len(tunable)} tunable ones are tuned",
            "GFLOP a call": f"{sum(layer.flops for layer in variant.layers) / 1e9:.3g} at fixed sizes",
        }
    )
    if list_layers:
        print()
        rows = (
            (layer.name, layer.kernel, "yes" if layer.tuned else "", f"{layer.flops / 1e6:.1f}")
            for layer in variant.layers
        )
        print_table(["layer", "kernel", "tuned", "MFLOP"], rows, text_columns=3)


def command(
    model: options.ModelPath,
    layers: Annotated[bool, typer.Option("--layers", help="List the layers too.")] = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
) -> None:
    """Show an artifact's inputs, outputs, requirements and origin. None of its code is run."""
    opened = artifact.read(api.artifact_for(model, config.read(config_file)))
    manifest = opened.manifest
    if as_json:
        print_json({"path": str(opened.path), **msgspec.to_builtins(manifest)})
        return
    print_fields({"artifact": opened.path, **manifest.provenance, "results": describe_check(manifest.check)})
    print()
    tensors = [
        (role, spec.name, spec.dtype, format_shape(spec.shape))
        for role, specs in (("input", manifest.inputs), ("output", manifest.outputs))
        for spec in specs
    ]
    print_table(["", "name", "type", "shape"], tensors, text_columns=4)
    for variant in manifest.variants:
        _print_variant(variant, layers)
