from onnxbox.cli import main

main()
