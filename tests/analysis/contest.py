"""Made-up records in the shape of the contest."""

from functools import partial

import numpy as np

from tests.analysis.synthetic import frozen, pack, plan, throughput

IMAGES = 600
LABELS = np.arange(IMAGES) // 10
BUDGETS = (0.5, 0.4, 0.3333)
GRIDS = ["methods", "lower resolution", "free resolution", "by the image", "ablations"]
# Each one's title, GMACs and fingerprint.
BACKBONES = {
    "timm/vit_tiny.augreg": ("ViT-Ti/16", 1.25, "aa"),
    "timm/vit_small.augreg": ("ViT-S/16", 4.6, "aa"),
    "timm/deit_small.fb": ("DeiT-S/16", 4.6, "bb"),
    "timm/vit_base.augreg": ("ViT-B/16", 17.6, "aa"),
    "facebook/dinov2-small": ("DINOv2-S", 6.1, "cc"),
    "timm/deit_tiny.fb": ("DeiT-Ti/16", 1.25, "bb"),
}
TINY, SMALL, DEIT, BASE, DINO, DEIT_TINY = BACKBONES
# The share of answers that each method changes at half the FLOPs.
CHANGED = {
    **{"adaptive": 0.04, "diffrate": 0.06, "transforming": 0.045, "tome": 0.09, "tofu": 0.07},
    **{"mctf": 0.08, "evit": 0.12, "topk": 0.11, "none": 0.1, "ats": 0.1},
}


class Contest:
    """Collects runs, and writes the plan that a study with their grids would have."""

    def __init__(self, backbones=BACKBONES):
        self.runs, self.grids, self.variants, self.full = [], {}, {}, {}
        self.hardness = np.random.default_rng(0).random(IMAGES)
        for number, backbone in enumerate(backbones):
            noise = np.random.default_rng(number + 1).normal(0, 0.1, IMAGES)
            answers = np.where(self.hardness + noise < 0.2, LABELS + 1, LABELS)
            self.full[backbone] = self._run("unmerged", backbone, answers, 1, None), answers

    def add(self, grid, backbone, budget, reducer, changed, *, found=224, search=True, **model):
        """`changed` holds the images whose answers change, or is about the share of them."""
        if isinstance(changed, float):
            noise = np.random.default_rng(len(self.runs)).normal(0, 0.1, IMAGES)
            changed = np.argsort(self.hardness + noise)[: round(changed * IMAGES)]
        answers = self.full[backbone][1].copy()
        answers[changed] += 2
        if search:
            model |= {"search": True, "flops_share": budget, "search_sizes": [found]}
        share = model.pop("share", 0.99 * budget)
        record = self._run(grid, backbone, answers, share, budget, reducer=reducer, **model)
        if search:
            record["search"] = {"found": {"image_size": found}, "trials": 40, "images": 256}
            record["evaluations"][0]["size"] = found
        if model.get("cascade") or reducer == "ats":
            macs = record["macs"]
            record["evaluations"][0] |= {"macs_std": macs / 4, "padded_macs": macs * 11 // 10}
            record["evaluations"][0] |= {"second_pass_share": 0.2} if model.get("cascade") else {}
        return record

    def records(self, ranking=GRIDS):
        labels = {source: title for source, (title, _, _) in BACKBONES.items()}
        design = {"grids": self.grids, "variants": self.variants}
        report = {"report": {"ranking": ranking, "labels": labels}}
        return [plan(self.runs, "contest") | design | report, *self.runs]

    def timings(self):
        return [
            throughput(record, 1e9 * (record["macs"] / 1e9) ** -power / 1e7, batch_size=batch)
            for record in self.runs
            for batch, power in ((1, 0.4), (16, 0.8))
        ]

    def _run(self, grid, backbone, answers, share, budget, **model):
        _, gmacs, fingerprint = BACKBONES[backbone]
        model = {"fingerprint": fingerprint, "patch_size": 14 if backbone == DINO else 16} | model
        record = frozen(answers, pretrained=backbone, macs=round(1e9 * gmacs * share), **model)
        record["settings"]["eval"] = {"probe": "knn" if backbone == DINO else "head"}
        record["data"] |= {"name": "imagenet", "eval_images": IMAGES}
        correct = answers == LABELS
        record["evaluations"][0] |= {
            "top1": 100 * float(correct.mean()),
            "correct": pack(np.packbits(correct)),
            "labels": pack(LABELS.astype("<u2")),
        }
        varied = [key for key in model if key not in ("fingerprint", "patch_size", "reducer_args")]
        varied += [f"reducer_args.{key}" for key in model.get("reducer_args", {})]
        self.variants[record["variant_id"]] = {
            "varied": ["pretrained", *varied, *["data.image_size"] * ("size" in model)],
            "budget": {"flops_share": budget} if budget else {},
            "baseline": self.full[backbone][0]["variant_id"] if budget else None,
        }
        self.grids.setdefault(grid, []).append(record["variant_id"])
        self.runs.append(record)
        return record


def whole_contest():
    contest = Contest()
    for backbone in list(BACKBONES)[:-1]:
        for budget in BUDGETS:
            scale = (0.5 / budget) ** 2.5 * (0.7 if backbone == BASE else 1)
            changed = {reducer: share * scale for reducer, share in CHANGED.items()}
            add = partial(contest.add, backbone=backbone, budget=budget)
            for reducer in list(CHANGED)[:8]:
                add("methods", reducer=reducer, changed=changed[reducer])
            add("lower resolution", reducer="none", changed=changed["none"], found=144)
            add("free resolution", reducer="adaptive", changed=0.9 * changed["adaptive"], found=192)
            add("by the image", reducer="ats", changed=changed["ats"], share=1.02 * budget)
            for reducer in ("adaptive", "diffrate", "none") if backbone != DINO else ():
                add("by the image", reducer=reducer, changed=changed[reducer] / 4, cascade=True)
    for backbone in (TINY, DEIT):
        for arguments in ({"rounds": 1}, {"keep_norm": False}):
            contest.add("ablations", backbone, 0.4, "adaptive", 0.09, reducer_args=arguments)
    return contest
