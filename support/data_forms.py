"""The same rows, written in each form in which people hold a data set."""

import base64
import csv
import io
import json
import tarfile

from support.helpers import write_jsonl


def png_bytes(picture):
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return encoded.getvalue()


def write_tsv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t")
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def with_files(folder, rows):
    """Each row has a `question`, an `answer`, and the bytes of its `image`."""
    for index, row in enumerate(rows):
        (folder / f"{index}.png").write_bytes(row["image"])
    return [row | {"image": f"{index}.png"} for index, row in enumerate(rows)]


def as_data_set(rows):
    import datasets

    cells = [row | {"image": {"bytes": row["image"], "path": None}} for row in rows]
    return datasets.Dataset.from_list(cells).cast_column("image", datasets.Image())


def json_lines(folder, rows):
    return write_jsonl(folder / "data.jsonl", with_files(folder, rows))


def parquet(folder, rows):
    as_data_set(rows).to_parquet(folder / "data [1].parquet")
    return folder / "data [1].parquet"


def saved_to_disk(folder, rows):
    as_data_set(rows).save_to_disk(folder / "saved")
    return folder / "saved"


def arrow(folder, rows):
    return next(saved_to_disk(folder, rows).glob("*.arrow"))


def tar_shards(folder, rows):
    for shard, start in enumerate(range(0, len(rows), 2)):
        files = {}
        for index, row in enumerate(rows[start : start + 2], start):
            files[f"{index}.png"] = row["image"]
            files[f"{index}.json"] = json.dumps(row | {"image": None}).encode()
        write_tar(folder / f"{shard:03}.tar", files)
    return folder / "*.tar"


def image_folder(folder, rows):
    named = [{"file_name": row.pop("image"), **row} for row in with_files(folder, rows)]
    write_jsonl(folder / "metadata.jsonl", named)
    return folder


def conversations(folder, rows):
    listed = []
    for row in with_files(folder, rows):
        question = {"from": "human", "value": f"<image>\n{row['question']}"}
        answer = {"from": "gpt", "value": row["answer"]}
        listed.append({"image": row["image"], "conversations": [question, answer]})
    (folder / "llava.json").write_text(json.dumps(listed, indent=2))
    return folder / "llava.json"


def messages(folder, rows):
    listed = []
    for row in rows:
        image = {"type": "image", "index": 0, "text": None}
        question = {"type": "text", "index": None, "text": row["question"]}
        answer = {"type": "text", "index": None, "text": row["answer"]}
        turns = [
            {"role": "user", "content": [image, question]},
            {"role": "assistant", "content": [answer]},
        ]
        listed.append({"image": row["image"], "messages": turns})
    return parquet(folder, listed)


def tsv(folder, rows):
    encoded = [
        {"index": index, **row, "image": base64.b64encode(row["image"]).decode()}
        for index, row in enumerate(rows)
    ]
    return write_tsv(folder / "data.tsv", encoded)


FORMS = [
    *(json_lines, parquet, tar_shards, conversations, tsv),
    *(arrow, saved_to_disk, image_folder, messages),
]
