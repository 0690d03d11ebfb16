name: doctor on Apple silicon

on:
  workflow_dispatch:
    inputs:
      model:
        description: A model's name or hub id
        default: 8bit

permissions:
  contents: read

jobs:
  doctor:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install .
      - run: minicpm-edge doctor --model "$MODEL" --json | tee doctor.json
        shell: bash
        env:
          MODEL: ${{ inputs.model }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: doctor
          path: doctor.json
