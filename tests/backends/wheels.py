"""Runs scripts on a wheel in a folder of its own, which shadows what is installed and leaves it alone."""

import os
import subprocess
import sys

from tests.support import ROOT

WHEELS = {
    "cuda": "onnxruntime-gpu==1.32.0",
    "oldest triton": "triton==3.6.0",
    "rocm": "onnxruntime-rocm==1.22.2.post3",
    "migraphx": "onnxruntime-migraphx==1.27.1",
    "web": "onnxruntime-ep-webgpu==0.4.0",
    "genai": "onnxruntime-genai==0.18.0",
    "optimum": "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2 "
    "sentence-transformers==5.7.0 datasets==4.0.0 requests urllib3 charset-normalizer certifi",
    "ocr": "rapidocr_onnxruntime==1.4.4",
}


def install(provider, folder):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([*command, *WHEELS[provider].split()], check=True)
    return folder


def python(folder, *arguments, **environment):
    """Returns what it printed."""
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", **environment}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
