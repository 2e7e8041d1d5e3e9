"""Opens a folder as those who serve it do, and prints the answers as JSON: TASK FOLDER INPUT...

It runs in a process of its own, since Optimum needs an older transformers than ortclip does.
"""

import json
import sys

import transformers


def opened(kind, folder):
    from optimum import onnxruntime

    return getattr(onnxruntime, f"ORTModelFor{kind}").from_pretrained(folder)


def classes(folder, texts):
    model = opened("SequenceClassification", folder)
    return transformers.pipeline("text-classification", model, tokenizer=folder, framework="pt")(texts)


def tags(folder, texts):
    model = opened("TokenClassification", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for words in map(str.split, texts):
        tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        starts = [tokens.word_ids().index(word) for word in range(len(words))]
        yield {"label": [model.config.id2label[x] for x in model(**tokens).logits[0, starts].argmax(1).tolist()]}


def text_to_text(folder, texts):
    model = opened("Seq2SeqLM", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in texts:
        [written] = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=256)
        yield {"text": tokenizer.decode(written, skip_special_tokens=True)}


def speech(folder, paths):
    import soundfile

    model = opened("SpeechSeq2Seq", folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    features = processor([soundfile.read(path)[0] for path in paths], sampling_rate=16000, return_tensors="pt")
    return [{"text": text} for text in processor.batch_decode(model.generate(**features), skip_special_tokens=True)]


def embeddings(folder, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, backend="onnx").encode(texts).tolist()


def continuations(folder, texts):
    import onnxruntime_genai as genai

    tokenizer = genai.Tokenizer(model := genai.Model(folder))
    for prompt in map(tokenizer.encode, texts):
        (settings := genai.GeneratorParams(model)).set_search_options(max_length=len(prompt) + 8, do_sample=False)
        (generator := genai.Generator(model, settings)).append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        yield {"text": tokenizer.decode(generator.get_sequence(0)[len(prompt) :])}


if __name__ == "__main__":
    task, folder, *inputs = sys.argv[1:]
    print(json.dumps(list(globals()[task](folder, inputs))))
