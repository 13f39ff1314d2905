"""The examples that join other tools: FastAPI, MLflow and Optuna."""

import json
import runpy
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

import detection
from tests.builders import ROOT, toy
from tests.detection.fake_step import fake_step


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.fixture
def post(trained):
    app = example("serve.py")["make_app"](detection.load(trained))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/detect?min_score=0"
        yield lambda content: json.load(opener.open(url, content))
        server.should_exit = True
        thread.join()


@pytest.mark.slow
def test_eight_clients_at_once_get_the_serial_answers(post, trained, shapes):
    paths = sorted(shapes.glob("train/*.png")) * 3
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(post, [path.read_bytes() for path in paths]))
    model = detection.load(trained)
    assert answers == [model.predict(path, 0).entries() for path in paths]
    assert all(answers)
    with pytest.raises(urllib.error.HTTPError, match="422"):
        post(b"no image")


@pytest.mark.slow
def test_mlflow_gets_the_settings_the_curves_and_a_model(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    script = example("mlflow_tracking.py")
    with fake_step():
        run = script["train"](shapes, toy())
    mlflow = script["mlflow"]
    logged, client = mlflow.last_active_run(), mlflow.MlflowClient()
    assert logged.data.params["train.total_steps"] == "12"
    assert logged.data.metrics["AP"] == pytest.approx(run.metrics["AP"])
    assert len(client.get_metric_history(logged.info.run_id, "total_loss")) == 12
    assert list(tmp_path.glob("mlruns/**/model/weights.safetensors"))


@pytest.mark.slow
def test_optuna_trains_with_what_it_suggests(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fake_step():
        study = example("optuna_search.py")["search"](shapes, toy(), trials=2)
    for trial in study.trials:
        params = detection.load_params(f"{trial.user_attrs['run']}/params.yaml")
        assert params.train.learning_rate.init_learning_rate == trial.params["rate"]
    assert len({trial.user_attrs["run"] for trial in study.trials}) == 2
