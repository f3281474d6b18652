.PHONY: chart

chart:
	python3 bench/chart.py > docs/performance.svg

lint::
	python3 bench/chart.py | cmp - docs/performance.svg || { echo 'the chart is out of date; run make chart'; exit 1; }
