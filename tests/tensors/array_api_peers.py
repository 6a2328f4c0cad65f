"""SciPy and scikit-learn on tensors, against themselves on NumPy arrays. A script, as SciPy is set up on import."""

import numpy as np
import sklearn
from scipy import differentiate, integrate, special, stats
from scipy.optimize import elementwise
from sklearn import linear_model, metrics, model_selection, naive_bayes, preprocessing

import cubepy as cb

# Each takes a matrix of floats and a label for each row.
CALLS = {
    "pearsonr": lambda x, y: stats.pearsonr(x[:, 0], x[:, 1]),
    "ttest_ind": lambda x, y: stats.ttest_ind(x[:, 0], x[:, 1] + 3),
    "describe": lambda x, y: stats.describe(x)[2:],
    "tvar": lambda x, y: stats.tvar(x, (-1, 1)),
    "false_discovery_control": lambda x, y: stats.false_discovery_control(special.expit(x[:, 0])),
    "logsumexp": lambda x, y: special.logsumexp(x, axis=1),
    "find_root": lambda x, y: elementwise.find_root(lambda v, k: v**3 - k, (x[0] - 9, 9.0), args=(x[1],)).x,
    "derivative": lambda x, y: differentiate.derivative(lambda v: v**2, x[0]).df,
    "simpson": lambda x, y: integrate.simpson(x, dx=0.1),
    "Normalizer": lambda x, y: preprocessing.Normalizer().fit_transform(x),
    "normalize": lambda x, y: preprocessing.normalize(x, axis=0),
    "StandardScaler": lambda x, y: preprocessing.StandardScaler().fit_transform(x),
    "GaussianNB": lambda x, y: naive_bayes.GaussianNB().fit(x, y).predict_proba(x),
    "PoissonRegressor": lambda x, y: linear_model.PoissonRegressor().fit(x, x[:, 0] ** 2).predict(x),
    "train_test_split": lambda x, y: model_selection.train_test_split(x, random_state=0),
    "r2_score": lambda x, y: metrics.r2_score(x, x**3),
}


def parts(result):
    return [np.asarray(part) for part in (result if isinstance(result, tuple | list) else [result])]


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    cb.set_device("cpu")
    labels = np.arange(40) % 3
    for dtype, tolerance in ((np.float64, 1e-11), (np.float32, 1e-3)):
        values = np.random.default_rng(0).normal(size=(40, 4)).astype(dtype)
        for name, call in CALLS.items():
            results = parts(call(cb.tensor(values, dtype), cb.tensor(labels))), parts(call(values, labels))
            for found, expected in zip(*results, strict=True):
                np.testing.assert_allclose(found, expected, rtol=tolerance, err_msg=name, strict=True)
