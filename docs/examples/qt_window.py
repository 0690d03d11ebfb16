"""A chat window with streaming and a Stop button: python qt_window.py [MODEL]. It needs PySide6."""

import sys
import threading

from PySide6.QtCore import Signal
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QApplication, QLineEdit, QPlainTextEdit, QPushButton, QVBoxLayout, QWidget

from minicpm_edge import Engine, Error, Notice, Stream, Text


class Window(QWidget):
    # Qt delivers a signal from another thread on the UI thread.
    wrote = Signal(str)
    idle = Signal()

    def __init__(self, model: str) -> None:
        super().__init__()
        self.stream: Stream | None = None
        self.transcript = QPlainTextEdit(readOnly=True)
        self.question = QLineEdit(placeholderText="Ask something")
        self.question.setEnabled(False)
        self.stop = QPushButton("Stop")
        layout = QVBoxLayout(self)
        for widget in (self.transcript, self.question, self.stop):
            layout.addWidget(widget)
        self.wrote.connect(self.append)
        self.idle.connect(self.accept_typing)
        self.question.returnPressed.connect(self.ask)
        self.stop.clicked.connect(lambda: self.stream and self.stream.cancel())
        threading.Thread(target=self.load, args=(model,), daemon=True).start()

    def load(self, model: str) -> None:
        try:
            engine = Engine.load(
                model, progress=lambda step: self.wrote.emit(step.text + "\n") if step.stage == "notice" else None
            )
        except Error as error:
            self.wrote.emit(str(error))
        else:
            self.chat = engine.chat()
            self.idle.emit()

    def ask(self) -> None:
        self.append(f"\n> {self.question.text()}\n")
        self.stream = self.chat.stream(self.question.text())  # This returns at once.
        self.question.clear()
        self.question.setEnabled(False)
        threading.Thread(target=self.read, args=(self.stream,), daemon=True).start()

    def read(self, stream: Stream) -> None:
        try:
            for event in stream:
                if isinstance(event, Text | Notice):
                    self.wrote.emit(event.text)
        except Error as error:
            self.wrote.emit(str(error))
        self.idle.emit()

    def append(self, text: str) -> None:
        self.transcript.moveCursor(QTextCursor.MoveOperation.End)
        self.transcript.insertPlainText(text)

    def accept_typing(self) -> None:
        self.question.setEnabled(True)
        self.question.setFocus()


if __name__ == "__main__":
    app = QApplication()
    window = Window(sys.argv[1] if len(sys.argv) > 1 else "8bit")
    window.show()
    sys.exit(app.exec())
