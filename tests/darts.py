"""A drawn data set of darts at any angle, with keypoints, rotated boxes and masks."""

import json

import cv2
import numpy as np

NAMES = ["tip", "left_fin", "right_fin"]
SIZE = 96
_RECTANGLE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_POINTS = np.array([[0.9, 0], [-0.9, -0.8], [-0.9, 0.8]])


def draw(folder, count=24, size=SIZE):
    """Writes `labels.json` and its images. A dart is a bright bar whose tip is red."""
    folder.mkdir(parents=True, exist_ok=True)
    category = {"id": 1, "name": "dart", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
    coco = {"images": [], "annotations": [], "categories": [category]}
    for id_ in range(1, count + 1):
        rng = np.random.default_rng(id_)
        image = rng.integers(20, 60, (size, size, 3), dtype=np.uint8)
        for cell in rng.permutation((size // 48) ** 2)[: (size // 48) ** 2 // 2]:
            centre = 48 * np.array(divmod(cell, size // 48)) + rng.uniform(22, 26, 2)
            turn = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
            half = rng.uniform((15, 6), (19, 8))
            corners, points = (each * half @ turn + centre for each in (_RECTANGLE, _POINTS))
            tip = (_RECTANGLE * [0.3, 1] + [0.7, 0]) * half @ turn + centre
            for outline, colour in ((corners, (220, 220, 220)), (tip, (30, 30, 250))):
                cv2.fillPoly(image, [np.int32((outline - 0.5) * 16)], colour, cv2.LINE_AA, 4)
            coco["annotations"].append({
                "id": len(coco["annotations"]) + 1,
                "image_id": id_,
                "category_id": 1,
                "bbox": [*corners.min(axis=0), *np.ptp(corners, axis=0)],
                "segmentation": [corners.ravel().tolist()],
                "corners": corners.ravel().tolist(),
                "keypoints": np.column_stack([points, [2, 2, 1]]).ravel().tolist(),
            })  # fmt: skip
        cv2.imwrite(folder / f"{id_}.png", image)
        coco["images"].append({"id": id_, "file_name": f"{id_}.png", "height": size, "width": size})
    (folder / "labels.json").write_text(json.dumps(coco))
    return folder / "labels.json"
