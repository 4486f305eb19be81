"""What one would write with `datasets`, PyAV and the stock processor: ids, labels and features."""

import os
import sys

import av
import datasets
import numpy as np
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata


def _read(path: str, videos: object) -> tuple[np.ndarray, VideoMetadata]:
    """As transformers' PyAV reader: it converts only the chosen frames, and stops at the last."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        count, fps = stream.frames, float(stream.average_rate)
        facts = VideoMetadata(count, fps, stream.width, stream.height, count / fps)
        facts.frames_indices = chosen = list(map(int, videos.sample_frames(facts)))
        frames = []
        for number, frame in enumerate(container.decode(stream)):
            if number > chosen[-1]:
                break
            if number in chosen:
                frames.append(frame.to_ndarray(format="rgb24"))
    return np.stack(frames), facts


def main(source: str, model: str, out: str, width: str) -> None:
    processor = AutoProcessor.from_pretrained(model)
    rows = datasets.load_dataset("json", data_files=f"{source}/rows.jsonl", cache_dir=out)["train"]

    def prepare(row: dict) -> dict:
        frames, facts = _read(f"{source}/{row['video']}", processor.video_processor)
        question, answer = (one["content"].removeprefix("<video>") for one in row["messages"])
        asked = [{"type": "video", "video": frames}, {"type": "text", "text": question}]
        chat = [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        options = {"video_metadata": [facts], "do_sample_frames": False}
        made = processor.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
        )
        ids = made["input_ids"][0].tolist()
        taught = len(processor.tokenizer.encode(answer, add_special_tokens=False)) + 2
        features = np.zeros((np.bincount(ids).max(), int(width)), np.int16).tobytes()
        labels = [-100] * (len(ids) - taught) + ids[-taught:]
        return {"input_ids": ids, "labels": labels, "features": features}

    cores = len(os.sched_getaffinity(0))
    mapped = rows.map(
        prepare, num_proc=cores, writer_batch_size=4, remove_columns=rows.column_names
    )
    print(sum(len(chunk.flatten()) for chunk in mapped.data["input_ids"].chunks))


if __name__ == "__main__":
    main(*sys.argv[1:])
