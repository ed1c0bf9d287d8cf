from taskbay.adapters.qa.adapter import QaAdapter

ADAPTER = QaAdapter
